"""The kernel for Python: IPython as a library, with none of Jupyter."""
