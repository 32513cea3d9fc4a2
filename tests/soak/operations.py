"""What the keys do between faults. Each operation returns a word on its subject, for the log."""

from collections.abc import Callable
from dataclasses import replace

from changes import Change, Resume, plan_fork, plan_pause, plan_remove, plan_save
from checks import (
    DISK_FILE,
    MEMORY_FILE,
    TEMPLATE,
    VOLUME_FILE,
    VOLUME_FOLDER,
    check_content,
    check_listings,
    check_template,
    check_volume,
    check_volume_from,
)
from client import Call, execute, write_file
from model import KEYS, NAMES, Boot, Content, Model, NoSubject, Sandbox, Volume, text_of

# Fewer than this are not removed, so that most operations find a subject.
MIN_SANDBOXES = 5
MAX_VOLUMES = 3


def create(model: Model) -> str:
    model.need_room()
    key = model.pick(KEYS)
    id: str = Call(key, "POST", "sandboxes", {"template": TEMPLATE}).demand(model)["id"]
    model.sandboxes[id] = Sandbox(id, key, [Content()])
    check_content(model, model.sandboxes[id], past_cache=False)
    return id


def create_from_saved(model: Model) -> str:
    model.need_room()
    template = model.pick(model.usable_templates())
    id = Call(template.owner, "POST", "sandboxes", {"template": template.name}).demand(model)["id"]
    model.sandboxes[id] = Sandbox(id, template.owner, [template.content])
    check_content(model, model.sandboxes[id], past_cache=True)
    return f"{id} from {template.name}"


def start_writer(model: Model, volume: Volume) -> Sandbox:
    body = {"template": TEMPLATE, "volumes": [{"volume": volume.name, "path": VOLUME_FOLDER}]}
    id = Call(volume.owner, "POST", "sandboxes", body).demand(model)["id"]
    model.sandboxes[id] = Sandbox(id, volume.owner, [Content(synced=len(volume.writes))], volume.name)
    check_volume_from(model, volume, id)
    return model.sandboxes[id]


def create_writer(model: Model) -> str:
    model.need_room()
    volume = model.pick(model.idle_volumes())
    return f"{start_writer(model, volume).id} with {volume.name}"


def write_to(model: Model, sandbox: Sandbox, mark: int) -> None:
    for path in (DISK_FILE, MEMORY_FILE):
        write_file(model, sandbox.owner, sandbox.id, path, text_of(mark))
    sandbox.contents = [replace(sandbox.contents[0], disk=mark, memory=mark)]


def write(model: Model) -> str:
    sandbox = model.pick(model.running())
    mark = model.new_mark()
    write_to(model, sandbox, mark)
    return f"{mark} to {sandbox.id}"


def append_and_sync(model: Model, sandbox: Sandbox, mark: int, lines: int) -> None:
    assert sandbox.volume
    script = f"cat >>{VOLUME_FILE} && sync {VOLUME_FILE}"
    execute(model, sandbox.owner, sandbox.id, "sh", "-c", script, input=text_of(mark, lines))
    volume = model.volumes[sandbox.volume]
    volume.writes.append((mark, lines))
    sandbox.contents = [replace(sandbox.contents[0], synced=len(volume.writes))]


def sync(model: Model) -> str:
    sandbox = model.pick(each for each in model.running() if each.volume)
    mark = model.new_mark()
    append_and_sync(model, sandbox, mark, lines=model.dice.randint(1, 300))
    return f"{mark} to {sandbox.volume} by {sandbox.id}"


def read(model: Model) -> str:
    sandbox = model.pick(model.running())
    check_content(model, sandbox, past_cache=False)
    return sandbox.id


def bring_back(model: Model, sandbox: Sandbox) -> None:
    """Resumes it with its memory, unless the host rightly refuses that."""
    plain = Resume(sandbox, boot=False)
    answer = plain.send(model)
    if answer.code() == "cannot_restore" and sandbox.boot is not Boot.NEEDLESS:
        Resume(sandbox, boot=True).carry_out(model)
        return
    assert answer.succeeded(), f"the resume of {sandbox} got {answer}"
    assert sandbox.boot is not Boot.NEEDED, f"the old memory of {sandbox} was resumed over its volume"
    plain.record(model, answer.json())
    plain.verify(model)


def resume(model: Model) -> str:
    sandbox = model.pick(model.resumable())
    bring_back(model, sandbox)
    return sandbox.id


def boot(model: Model) -> str:
    return carry_out(model, Resume(model.pick(model.resumable()), boot=True))


def carry_out(model: Model, change: Change) -> str:
    change.carry_out(model)
    return str(change.call())


def remove(model: Model) -> str:
    if len(model.sandboxes) <= MIN_SANDBOXES:
        raise NoSubject
    return carry_out(model, plan_remove(model))


def make_volume(model: Model, key: str, name: str) -> Volume:
    made = Call(key, "POST", "volumes", {"name": name, "size_mib": 16}).demand(model)
    model.volumes[made["name"]] = Volume(made["name"], key)
    return model.volumes[made["name"]]


def create_volume(model: Model) -> str:
    if len(model.volumes) >= MAX_VOLUMES:
        raise NoSubject
    key = model.pick(KEYS)
    name = model.pick(each for each in NAMES if f"{each}@{key}" not in model.volumes)
    return make_volume(model, key, name).name


def read_volume(model: Model) -> str:
    volume = model.pick(model.idle_volumes())
    check_volume(model, volume)
    return volume.name


def discard_volume(model: Model, volume: Volume) -> None:
    # Otherwise a removal could hide a loss.
    check_volume(model, volume)
    Call(volume.owner, "DELETE", f"volumes/{volume.name}").demand(model)
    del model.volumes[volume.name]


def remove_volume(model: Model) -> str:
    volume = model.pick(model.idle_volumes())
    discard_volume(model, volume)
    return volume.name


def remove_template(model: Model) -> str:
    template = model.pick(model.usable_templates())
    check_template(model, template)
    Call(template.owner, "DELETE", f"templates/{template.name}").demand(model)
    del model.templates[template.name]
    return template.name


def list_own(model: Model) -> str:
    key = model.pick(KEYS)
    check_listings(model, key)
    return key


def ask_for_anothers(model: Model) -> str:
    """To a key, what another key owns does not exist."""
    key = model.pick(KEYS)
    calls = []
    for sandbox in model.sandboxes.values():
        if sandbox.owner != key:
            path = f"sandboxes/{sandbox.id}"
            calls.append(Call(key, "GET", path))
            calls.append(Call(key, "GET", f"{path}/files?path={DISK_FILE}"))
            calls.append(Call(key, "POST", f"{path}/{'resume' if sandbox.paused else 'fork'}", {}))
    for template in model.templates.values():
        if template.owner != key:
            calls.append(Call(key, "GET", f"templates/{template.name}"))
            calls.append(Call(key, "POST", "sandboxes", {"template": template.name}))
    for volume in model.volumes.values():
        if volume.owner != key:
            mount = {"volume": volume.name, "path": VOLUME_FOLDER, "read_only": True}
            calls.append(Call(key, "GET", f"volumes/{volume.name}"))
            calls.append(Call(key, "POST", "sandboxes", {"template": TEMPLATE, "volumes": [mount]}))
    call = model.pick(calls)
    call.expect_refusal(model, "not_found")
    return str(call)


# Each with its weight. Those that start or save a VM take ten to a hundred times as long as the others.
OPERATIONS: dict[str, tuple[float, Callable[[Model], str]]] = {
    "write": (25, write),
    "read": (20, read),
    "sync": (10, sync),
    "list": (8, list_own),
    "ask for another's": (14, ask_for_anothers),
    "create": (2, create),
    "create from saved": (0.8, create_from_saved),
    "create with volume": (4, create_writer),
    "pause": (4, lambda model: carry_out(model, plan_pause(model))),
    "resume": (5, resume),
    "resume by boot": (0.1, boot),
    "fork": (0.9, lambda model: carry_out(model, plan_fork(model))),
    "save": (0.6, lambda model: carry_out(model, plan_save(model))),
    "remove": (5, remove),
    "create volume": (2, create_volume),
    "read volume": (1, read_volume),
    "remove volume": (0.5, remove_volume),
    "remove template": (0.5, remove_template),
}
