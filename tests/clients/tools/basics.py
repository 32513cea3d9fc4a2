"""The basic job of E2B's Python SDK, by calls that all its versions have."""

import e2b

sandbox = e2b.Sandbox.create(metadata={"job": "basics"}, envs={"WHO": "world"})
assert sandbox.commands.run("echo $WHO $USER").stdout == "world user\n"
sandbox.files.write("folder/note", "kept")
assert [entry.name for entry in sandbox.files.list("folder")] == ["note"]

listed = e2b.Sandbox.list(query=e2b.SandboxQuery(metadata={"job": "basics"})).next_items()
assert [each.sandbox_id for each in listed] == [sandbox.sandbox_id]
sandbox.set_timeout(1000)

sandbox.beta_pause()
assert sandbox.get_info().state == e2b.SandboxState.PAUSED
resumed = e2b.Sandbox.connect(sandbox.sandbox_id)
assert resumed.files.read("folder/note") == "kept"
assert resumed.kill()
