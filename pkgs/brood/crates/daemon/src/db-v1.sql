-- A state database of version 1, which every release must open.
PRAGMA user_version = 1;
CREATE TABLE host (only INTEGER PRIMARY KEY CHECK (only = 1), id TEXT NOT NULL) STRICT;
CREATE TABLE templates (name TEXT PRIMARY KEY, image TEXT NOT NULL, spec TEXT NOT NULL, pool TEXT,
  declared INTEGER NOT NULL, pool_declared INTEGER NOT NULL) STRICT;
CREATE TABLE sandboxes (id TEXT PRIMARY KEY, record TEXT NOT NULL, console BLOB NOT NULL) STRICT;
INSERT INTO host VALUES (1, 'a1b2c3');
INSERT INTO templates VALUES ('base', 'oci:/images/base', '{
  "image_id": "5f70bf18a086007016e948b04aed3b82103a36bea41755b6cddfaf10ace3c6ef",
  "config": {"User": "", "Env": ["LANG=C.UTF-8"], "Entrypoint": [], "Cmd": ["bash"], "WorkingDir": ""},
  "shape": {"vcpus": 1, "memory_mib": 256}, "disk_mib": 1024, "env": {"A": "1"}
}', '{
  "hot": 4, "parked": null, "max_hot": null, "max_parked": 9, "max_age_ms": null, "idle_timeout_ms": null
}', 0, 0);
INSERT INTO sandboxes VALUES ('a1b2c30123456789abcd', '{
  "sandbox": {
    "id": "a1b2c30123456789abcd", "template": "base", "state": "ended", "source": "hot", "worker_pid": null,
    "vcpus": 1, "memory_mib": 256, "disk_mib": 1024, "limits": {"cpus": 0.5}, "metadata": {"job": "7"},
    "created_at": "2026-12-25T12:00:00.000Z", "expires_at": "2026-12-25T13:00:00.000Z",
    "timings": {"orchestration_ms": 0.1, "vmm_setup_ms": 0.0, "start_ms": 0.0, "guest_ready_ms": 0.0, "total_ms": 0.1},
    "warning": null, "ended_at": "2026-12-25T12:30:00.000Z", "end_cause": "failed",
    "end_reason": "the guest reset itself", "console_tail": "bye"
  },
  "purpose": "Kept", "key": {"name": "once", "request": "9f86d081"}
}', x'627965');
