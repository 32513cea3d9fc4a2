"""The code interpreter: a server inside a sandbox, which runs cells of code and keeps their state.

    server     speaks HTTP, in the protocol of E2B's code interpreter SDKs
    contexts   the named states, in each of which cells take turns
    kernel     the server's end of one context's process
    factory    has Python's libraries imported, and forks the process of each context
    python/, javascript/, bash/     what those processes run

docs/reference/code.md says what users see of it.
"""

# Only the loopback has it. From outside, the host's daemon is the one way in, and it asks for a token.
ADDRESS = ("127.0.0.1", 49999)
