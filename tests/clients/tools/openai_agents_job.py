"""What the OpenAI Agents SDK does with a sandbox on an agent's behalf: it fills it, uses it, pauses it and resumes it."""

import asyncio
import io
from pathlib import Path

import e2b
from agents import set_tracing_disabled
from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import Manifest
from agents.sandbox.entries import File

# Emulation is too slow for the SDK's own limits.
TIMEOUTS = dict.fromkeys(["keepalive_s", "cleanup_s", "fast_op_s", "file_upload_s", "snapshot_tar_s"], 300)


async def main():
    set_tracing_disabled(True)
    client = E2BSandboxClient()
    manifest = Manifest(entries={"task/numbers": File(content=b"6 7\n")})
    options = E2BSandboxClientOptions(sandbox_type="e2b", pause_on_exit=True, timeouts=TIMEOUTS)

    async with await client.create(manifest=manifest, options=options) as session:
        product = await session.exec("awk '{ print $1 * $2 }' task/numbers | tee /dev/shm/product")
        assert (product.exit_code, product.stdout) == (0, b"42\n"), product
        assert (await session.exec("exit 3")).exit_code == 3
        await session.write(Path("note"), io.BytesIO(b"kept"))

    # After a pause that fails, the SDK kills the sandbox, and a resume quietly makes another.
    sandbox_id = session.state.sandbox_id
    assert (await e2b.AsyncSandbox.get_info(sandbox_id)).state == e2b.SandboxState.PAUSED
    async with await client.resume(session.state) as resumed:
        assert resumed.state.sandbox_id == sandbox_id
        assert (await resumed.read(Path("note"))).read() == b"kept"
        assert (await resumed.exec("cat /dev/shm/product")).stdout == b"42\n"


asyncio.run(main())
