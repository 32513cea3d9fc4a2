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

# What a first cell tends to do. The default context runs it before the snapshot, so that it has its own copies of the
# pages that this writes. The template's rehearsal runs it again, so that the host knows which pages those are.
TYPICAL_CELL = """
import io, json
import numpy as np
import pandas as pd
table = pd.read_csv(io.StringIO("name,count\\na,1\\nb,2\\na,3"))
table["share"] = table["count"] / table["count"].sum()
print(table.groupby("name")["share"].mean(), json.dumps(np.arange(3).tolist()))
pd.DataFrame({"x": [1, 2], "y": [0.5, 1.5]}).describe()
"""
