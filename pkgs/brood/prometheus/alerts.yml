# For hosts that are scraped as the job `brood`, at least once a minute, and gateways as in prometheus.yml.
#
# Where a rule's `for` is longer than its window, that is so that a single burst cannot fire it.
#
# docs/reference/alerts.md is generated from this file, and takes each rule's comment that starts with "Fires".
groups:
  - name: brood
    rules:
      # A pool that scales to zero misses by design as it wakes, so it counts only while it stays awake.
      - alert: BroodCreatesMissPool
        # Fires when a pool has a minimum and is awake, and over 20% of its creates come from `restore` or `cold`.
        expr: |
          sum without (source) (rate(brood_creates_total{source=~"restore|cold"}[10m]))
            / sum without (source) (rate(brood_creates_total[10m])) > 0.2
          and sum without (tier) (brood_pool_minimum) > 0
          and sum without (tier) (min_over_time(brood_pool_wanted[10m])) > 0
        for: 20m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the creates of {{ $labels.template }} on {{ $labels.instance }}
            miss its pool. See in `brood pool ls` why it is not full; if it is only drained, raise its size or
            spawn_budget.

      # It takes at least three cold boots, over 25 minutes or more.
      - alert: BroodTemplateBootsCold
        # Fires when a template boots cold at least every 20 minutes.
        expr: increase(brood_creates_total{source="cold"}[20m]) > 0
        for: 45m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.template }} keeps booting cold on {{ $labels.instance }}. See in `brood template ls`, or in
            `brood inspect` of a new sandbox, why its snapshot is not used.

      # A busy tier is always a member or two short, so one that is serving creates is left to the first rule.
      - alert: BroodPoolNotFilling
        # Fires when a pool's refills fail, or a tier is short of members and serves nothing.
        expr: |
          count without (tier) (
            (brood_pool_failures > 0 and sum without (tier) (brood_pool_wanted) > 0)
            or (
              brood_pool_ready < brood_pool_wanted
              unless ignoring (source)
                label_replace(rate(brood_creates_total[5m]) > 0, "tier", "$1", "source", "(.+)")
            )
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            The pool of {{ $labels.template }} on {{ $labels.instance }} is failing, or stays short of members.
            `brood pool ls` says why.

      - alert: BroodMembersDying
        # Fires when more than 2 members of a pool die or hang in 15 minutes.
        expr: sum without (cause) (increase(brood_member_reaps_total{cause=~"died|unresponsive"}[15m])) > 2
        for: 20m
        labels:
          severity: warning
        annotations:
          summary: >-
            Members of the pool of {{ $labels.template }} on {{ $labels.instance }} keep dying or hanging. Read why
            in `journalctl BROOD_EVENT=member_reaped`, and check the host's load and memory.

      - alert: BroodSeccompViolation
        # Fires when seccomp has ended a sandbox in the last hour.
        expr: increase(brood_sandbox_ends_total{cause="seccomp"}[1h]) > 0
        labels:
          severity: critical
        annotations:
          summary: >-
            A worker of {{ $labels.template }} on {{ $labels.instance }} made a forbidden system call, which is a
            bug or an attempt to escape. Find it with `journalctl BROOD_CAUSE=seccomp`, and keep what
            `brood inspect` and `brood logs` say of it.

      # The other codes are a client's own doing, or a drain's.
      - alert: BroodCreatesFailing
        # Fires when refusals, or failures of one kind, exceed 5% of the creates that succeed.
        expr: |
          rate(brood_create_failures_total{code=~"at_capacity|bad_image|bad_snapshot|guest_failed|internal|kvm_unusable"}[5m])
            > ignoring (code) group_left 0.05 * sum without (source) (rate(brood_creates_total[5m]))
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: >-
            Creates of {{ $labels.template }} on {{ $labels.instance }}
            {{ if eq $labels.code "at_capacity" }}are refused for lack of room. Remove sandboxes, raise the host's
            limits or add a host.{{ else }}fail with {{ $labels.code }}. Run `brood doctor`, and read
            `journalctl BROOD_EVENT=create_failed`.{{ end }}

      - alert: BroodDiskNearReserve
        # Fires when the disk is within 2 GiB of its reserve.
        expr: brood_disk_free_bytes < brood_disk_reserve_bytes + 2 * 1024 ^ 3
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.instance }} has {{ $value | humanize1024 }}B of disk left, and refuses creates below its
            reserve. Remove sandboxes or templates, or grow the disk.

      - alert: BroodConfigurationNotInForce
        # Fires when part of the configuration is not in force.
        expr: brood_config_errors > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            Part of the configuration of {{ $labels.instance }} is not in force. Correct what `brood doctor` names,
            and run `systemctl reload brood`.

      - alert: BroodDown
        # Fires when the scrape of a host fails.
        expr: up{job="brood"} == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: >-
            The daemon on {{ $labels.instance }} does not answer. Check the host, then `systemctl status brood` and
            `journalctl -u brood`.

  - name: brood-fleet
    rules:
      # A host that asks for no creates is out by its own choice. Ten minutes leave time for a reboot.
      - alert: BroodHostDownAtGateway
        # Fires when a host that asks for creates fails a gateway's check.
        expr: |
          label_replace(
            count by (server) (haproxy_server_status{job="brood-gateway", proxy="creates", state="DOWN"} == 1),
            "host", "$1", "server", "(.+)"
          )
          unless on (host) brood_weight == 0
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $labels.host }} fails the health check of {{ $value }} of the gateways. Read why in a gateway's
            `journalctl -u haproxy`, and check the host, the network and the fleet's certificates.

      - alert: BroodNoHostTakesCreates
        # Fires when a gateway has no host to send creates to.
        expr: haproxy_backend_active_servers{job="brood-gateway", proxy="creates"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: >-
            The gateway {{ $labels.instance }} has no host to send creates to: each is down, draining, warming or
            full. Run `brood host` on them.

      - alert: BroodHostStaysDrained
        # Fires when a host is draining.
        expr: brood_draining == 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.instance }} has been draining for an hour, and takes no creates. Finish the work on it, and
            end the drain or reboot it.

      - alert: BroodHostStaysWarming
        # Fires when a host's declared templates and pools are not ready.
        expr: brood_warming == 1
        for: 20m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.instance }} gets no creates, since its declared templates and pools are still not ready.
            `brood template ls` and `brood pool ls` say why.

      - alert: BroodGatewayDown
        # Fires when the scrape of a gateway fails.
        expr: up{job="brood-gateway"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: >-
            The gateway {{ $labels.instance }} does not answer. Check the machine, then `systemctl status haproxy`
            and `journalctl -u haproxy`.

  # From each appliance's node exporter.
  - name: brood-appliance
    rules:
      - alert: BroodDiskFailing
        # Fires when a disk fails its own SMART check.
        expr: brood_appliance_disk_failing == 1
        labels:
          severity: critical
        annotations:
          summary: >-
            The disk {{ $labels.disk }} of {{ $labels.instance }} says that it is failing. Make a backup, and
            replace it.

      - alert: BroodMirrorDegraded
        # Fires when the data's mirror lacks a disk, or is still copying to one.
        expr: brood_appliance_mirror_missing_disks > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: >-
            The mirror of {{ $labels.instance }} lacks {{ $value }} of its disks. Unless `brood doctor` says that it
            is copying, attach one and run `brood-appliance mirror add`.

      - alert: BroodGenerationFellBack
        # Fires when a host runs an older generation, because the chosen one failed its trial.
        expr: brood_appliance_fallen_back == 1
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.instance }} has fallen back from an update. Read why in `journalctl -u brood-health`, and
            switch again.

      # A host that was off makes up for a missed backup within the hour.
      - alert: BroodBackupOld
        # Fires when no backup has succeeded for `backup.maxHours`.
        expr: time() - brood_appliance_backup_last_seconds > brood_appliance_backup_max_age_seconds
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: >-
            No backup of {{ $labels.instance }} has succeeded for {{ $value | humanizeDuration }}. Read why in
            `journalctl -u restic-backups-brood`.

      - alert: BroodCertificateExpiring
        # Fires when the certificate of a host's API or fleet has under 21 days left.
        expr: brood_appliance_certificate_expiry_seconds - time() < 21 * 24 * 3600
        labels:
          severity: warning
        annotations:
          summary: >-
            The certificate of the {{ $labels.certificate }} on {{ $labels.instance }} has under three weeks left.
            Renew it, and restart brood.
