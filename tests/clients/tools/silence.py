"""Uses a sandbox, stays silent until a line comes on standard input, and then uses it again."""

import e2b

sandbox = e2b.Sandbox.create(timeout=3600, metadata={"outlives": "its test"})
try:
    sandbox.commands.run("echo kept >note")
    input("silent\n")
    # One call goes to the sandbox's host name and one to the API's. Each has its own connection.
    assert sandbox.commands.run("cat note").stdout == "kept\n"
    assert sandbox.get_info().state == e2b.SandboxState.RUNNING
finally:
    sandbox.kill()
