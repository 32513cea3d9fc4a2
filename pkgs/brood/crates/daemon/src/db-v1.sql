-- A state database of version 1, which every release must open.
PRAGMA user_version = 1;
CREATE TABLE host (only INTEGER PRIMARY KEY CHECK (only = 1), id TEXT NOT NULL) STRICT;
CREATE TABLE templates (name TEXT PRIMARY KEY, image TEXT NOT NULL, spec TEXT NOT NULL, hot INTEGER, parked INTEGER,
  declared INTEGER NOT NULL) STRICT;
CREATE TABLE sandboxes (id TEXT PRIMARY KEY, record TEXT NOT NULL, console BLOB NOT NULL) STRICT;
INSERT INTO host VALUES (1, 'a1b2c3');
INSERT INTO templates VALUES ('base', 'oci:/images/base', '{
  "image_id": "5f70bf18a086007016e948b04aed3b82103a36bea41755b6cddfaf10ace3c6ef",
  "config": {"User": "", "Env": ["LANG=C.UTF-8"], "Entrypoint": [], "Cmd": ["bash"], "WorkingDir": ""},
  "shape": {"vcpus": 1, "memory_mib": 256}, "disk_mib": 1024, "env": {"A": "1"}
}', 4, 1, 0);
INSERT INTO sandboxes VALUES ('a1b2c30123456789abcd', '{
  "id": "a1b2c30123456789abcd", "template": "base", "state": "ended", "source": "hot", "worker_pid": null,
  "vcpus": 1, "memory_mib": 256, "created_at": "2026-12-25T12:00:00.000Z",
  "timings": {"orchestration_ms": 0.1, "vmm_setup_ms": 0.0, "start_ms": 0.0, "guest_ready_ms": 0.0, "total_ms": 0.1},
  "warning": null, "end_reason": "the guest reset itself"
}', x'627965');
