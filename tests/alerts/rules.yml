# Each case runs for two hours. In its query, an alert that fired at any time counts, so what is not
# listed stayed quiet throughout.
rule_files:
  - ../../pkgs/brood/prometheus/alerts.yml
evaluation_interval: 1m

tests:
  - name: creates fall to restore on one host of two
    input_series:
      - {series: 'brood_pool_minimum{instance="h1", template="a", tier="hot"}', values: 4x120}
      - {series: 'brood_pool_wanted{instance="h1", template="a", tier="hot"}', values: 4x120}
      - {series: 'brood_creates_total{instance="h1", template="a", source="hot"}', values: 0+10x30 305+5x89}
      - {series: 'brood_creates_total{instance="h1", template="a", source="restore"}', values: 0x30 5+5x89}
      - {series: 'brood_pool_minimum{instance="h2", template="a", tier="hot"}', values: 4x120}
      - {series: 'brood_pool_wanted{instance="h2", template="a", tier="hot"}', values: 4x120}
      - {series: 'brood_creates_total{instance="h2", template="a", source="hot"}', values: 0+1000x120}
      - {series: 'brood_creates_total{instance="h2", template="a", source="restore"}', values: 0x120}
    promql_expr_test:
      - expr: &fired group without (alertstate, severity) (count_over_time(ALERTS{alertstate="firing"}[3h]))
        eval_time: 2h
        exp_samples:
          - {labels: '{alertname="BroodCreatesMissPool", instance="h1", template="a"}', value: 1}
    alert_rule_test:
      - {alertname: BroodCreatesMissPool, eval_time: 50m, exp_alerts: []}
      - alertname: BroodCreatesMissPool
        eval_time: 1h
        exp_alerts:
          - exp_labels: {instance: h1, template: a, severity: warning}
            exp_annotations:
              summary: >-
                50% of the creates of a on h1 miss its pool. See in `brood pool ls` why it is not full; if it is only
                drained, raise its size or spawn_budget.

  - name: a parked pool whose creates fall to cold
    input_series:
      - {series: 'brood_pool_minimum{template="a", tier="hot"}', values: 0x120}
      - {series: 'brood_pool_wanted{template="a", tier="hot"}', values: 0x120}
      - {series: 'brood_pool_minimum{template="a", tier="parked"}', values: 4x120}
      - {series: 'brood_pool_wanted{template="a", tier="parked"}', values: 4x120}
      - {series: 'brood_creates_total{template="a", source="parked"}', values: 0x120}
      - {series: 'brood_creates_total{template="a", source="cold"}', values: 0+1x120}
    promql_expr_test:
      - expr: *fired
        eval_time: 2h
        exp_samples:
          - {labels: '{alertname="BroodCreatesMissPool", template="a"}', value: 1}
          - {labels: '{alertname="BroodTemplateBootsCold", source="cold", template="a"}', value: 1}

  - name: a single burst
    input_series:
      - {series: 'brood_pool_minimum{template="a", tier="hot"}', values: 4x120}
      - {series: 'brood_pool_wanted{template="a", tier="hot"}', values: 4x120}
      - {series: 'brood_creates_total{template="a", source="hot"}', values: 0+1x120}
      - {series: 'brood_creates_total{template="a", source="restore"}', values: 0x30 300+300x4 1500x84}
      - {series: 'brood_creates_total{template="a", source="cold"}', values: 0x30 50x89}
      - {series: 'brood_create_failures_total{template="a", code="at_capacity"}', values: 0x30 100 200x88}
    promql_expr_test:
      - expr: *fired
        eval_time: 2h
        exp_samples: []

  - name: a steady few misses
    input_series:
      - {series: 'brood_pool_minimum{template="a", tier="hot"}', values: 4x120}
      - {series: 'brood_pool_wanted{template="a", tier="hot"}', values: 4x120}
      - {series: 'brood_creates_total{template="a", source="hot"}', values: 0+10x120}
      - {series: 'brood_creates_total{template="a", source="restore"}', values: 0+1x120}
    promql_expr_test:
      - expr: *fired
        eval_time: 2h
        exp_samples: []

  - name: a template with no pool, and one with no minimum
    input_series:
      - {series: 'brood_creates_total{template="a", source="restore"}', values: 0+10x120}
      - {series: 'brood_pool_minimum{template="a", tier="hot"}', values: 0x120}
      - {series: 'brood_pool_wanted{template="a", tier="hot"}', values: 0x120}
      - {series: 'brood_creates_total{template="b", source="restore"}', values: 0+10x120}
      - {series: 'brood_pool_minimum{template="b", tier="hot"}', values: 0x120}
      - {series: 'brood_pool_wanted{template="b", tier="hot"}', values: 2x120}
    promql_expr_test:
      - expr: *fired
        eval_time: 2h
        exp_samples: []

  - name: a parked pool that serves from parked
    input_series:
      - {series: 'brood_pool_minimum{template="a", tier="hot"}', values: 0x120}
      - {series: 'brood_pool_wanted{template="a", tier="hot"}', values: 0x120}
      - {series: 'brood_pool_minimum{template="a", tier="parked"}', values: 4x120}
      - {series: 'brood_pool_wanted{template="a", tier="parked"}', values: 4x120}
      - {series: 'brood_pool_ready{template="a", tier="hot"}', values: 0x120}
      - {series: 'brood_pool_ready{template="a", tier="parked"}', values: 3x120}
      - {series: 'brood_creates_total{template="a", source="parked"}', values: 0+10x120}
      - {series: 'brood_creates_total{template="a", source="restore"}', values: 0x120}
    promql_expr_test:
      - expr: *fired
        eval_time: 2h
        exp_samples: []

  - name: a pool that scales to zero, and is woken every eight minutes
    input_series:
      - {series: 'brood_pool_minimum{template="a", tier="hot"}', values: 4x120}
      - {series: 'brood_pool_wanted{template="a", tier="hot"}', values: 0x3 4x3 0x3 4x3 0x3 4x3 0x3 4x3 0x3 4x3 0x3 4x3 0x3 4x3 0x3 4x3 0x3 4x3 0x3 4x3 0x3 4x3 0x3 4x3 0x3 4x3 0x3 4x3 0x3 4x3}
      - {series: 'brood_pool_ready{template="a", tier="hot"}', values: 0x4 4x2 0x4 4x2 0x4 4x2 0x4 4x2 0x4 4x2 0x4 4x2 0x4 4x2 0x4 4x2 0x4 4x2 0x4 4x2 0x4 4x2 0x4 4x2 0x4 4x2 0x4 4x2 0x4 4x2}
      - {series: 'brood_creates_total{template="a", source="hot"}', values: 0x120}
      - {series: 'brood_creates_total{template="a", source="restore"}', values: 0x3 1x7 2x7 3x7 4x7 5x7 6x7 7x7 8x7 9x7 10x7 11x7 12x7 13x7 14x7 15x7}
    promql_expr_test:
      - expr: *fired
        eval_time: 2h
        exp_samples: []

  - name: a pool that went to sleep while it was failing
    input_series:
      - {series: 'brood_pool_minimum{template="a", tier="hot"}', values: 4x120}
      - {series: 'brood_pool_wanted{template="a", tier="hot"}', values: 4x5 0x114}
      - {series: 'brood_pool_ready{template="a", tier="hot"}', values: 0x120}
      - {series: 'brood_pool_failures{template="a"}', values: 3x120}
    promql_expr_test:
      - expr: *fired
        eval_time: 2h
        exp_samples: []

  - name: no traffic, and a restart that resets the counters
    input_series:
      - {series: 'brood_pool_minimum{template="a", tier="hot"}', values: 4x120}
      - {series: 'brood_pool_wanted{template="a", tier="hot"}', values: 4x120}
      - {series: 'brood_pool_ready{template="a", tier="hot"}', values: 4x120}
      - {series: 'brood_pool_failures{template="a"}', values: 0x120}
      - {series: 'brood_creates_total{template="a", source="hot"}', values: 9x60 0x59}
      - {series: 'brood_creates_total{template="a", source="restore"}', values: 90x60 0x59}
      - {series: 'brood_creates_total{template="a", source="cold"}', values: 9x60 0x59}
      - {series: 'brood_create_failures_total{template="a", code="internal"}', values: 9x60 0x59}
      - {series: 'brood_sandbox_ends_total{template="a", cause="seccomp"}', values: 1x60 0x59}
    promql_expr_test:
      - expr: *fired
        eval_time: 2h
        exp_samples: []

  - name: a template with no pool boots cold now and then, and another only twice
    input_series:
      - {series: 'brood_creates_total{template="a", source="cold"}', values: 0x14 1x14 2x14 3x14 4x14 5x14 6x14 7x14}
      - {series: 'brood_creates_total{template="b", source="cold"}', values: 0x10 1x17 2x91}
    promql_expr_test:
      - expr: *fired
        eval_time: 2h
        exp_samples:
          - {labels: '{alertname="BroodTemplateBootsCold", source="cold", template="a"}', value: 1}

  - name: a failing pool, one that stays short, and one that recovers
    input_series:
      - {series: 'brood_pool_wanted{template="a", tier="hot"}', values: 4x120}
      - {series: 'brood_pool_failures{template="a"}', values: 0+2x120}
      - {series: 'brood_pool_wanted{template="b", tier="hot"}', values: 4x120}
      - {series: 'brood_pool_ready{template="b", tier="hot"}', values: 3x120}
      - {series: 'brood_pool_wanted{template="c", tier="hot"}', values: 4x120}
      - {series: 'brood_pool_ready{template="c", tier="hot"}', values: 0x10 4x109}
      - {series: 'brood_pool_failures{template="c"}', values: 1+1x10 0x109}
    promql_expr_test:
      - expr: *fired
        eval_time: 2h
        exp_samples:
          - {labels: '{alertname="BroodPoolNotFilling", template="a"}', value: 1}
          - {labels: '{alertname="BroodPoolNotFilling", template="b"}', value: 1}

  - name: the parked tier hides an empty hot one
    input_series:
      - {series: 'brood_pool_minimum{template="a", tier="hot"}', values: 4x120}
      - {series: 'brood_pool_wanted{template="a", tier="hot"}', values: 4x120}
      - {series: 'brood_pool_ready{template="a", tier="hot"}', values: 0x120}
      - {series: 'brood_creates_total{template="a", source="hot"}', values: 0x120}
      - {series: 'brood_creates_total{template="a", source="parked"}', values: 0+10x120}
    promql_expr_test:
      - expr: *fired
        eval_time: 2h
        exp_samples:
          - {labels: '{alertname="BroodPoolNotFilling", template="a"}', value: 1}

  - name: members die or hang steadily, die all at once, or only age
    input_series:
      - {series: 'brood_member_reaps_total{template="a", cause="died"}', values: 0+1x120}
      - {series: 'brood_member_reaps_total{template="b", cause="unresponsive"}', values: 0+1x120}
      - {series: 'brood_member_reaps_total{template="c", cause="died"}', values: 0x30 8x89}
      - {series: 'brood_member_reaps_total{template="c", cause="aged"}', values: 0+5x120}
    promql_expr_test:
      - expr: *fired
        eval_time: 2h
        exp_samples:
          - {labels: '{alertname="BroodMembersDying", template="a"}', value: 1}
          - {labels: '{alertname="BroodMembersDying", template="b"}', value: 1}

  - name: one seccomp violation
    input_series:
      - {series: 'brood_sandbox_ends_total{template="a", cause="seccomp"}', values: 0x30 1x89}
      - {series: 'brood_sandbox_ends_total{template="b", cause="panicked"}', values: 0+1x120}
    promql_expr_test:
      - expr: *fired
        eval_time: 2h
        exp_samples:
          - {labels: '{alertname="BroodSeccompViolation", cause="seccomp", template="a"}', value: 1}

  - name: creates are refused, all fail, seldom fail, or ask for a rung that is not ready
    input_series:
      - {series: 'brood_creates_total{instance="h1", template="a", source="hot"}', values: 0+10x120}
      - {series: 'brood_create_failures_total{instance="h1", template="a", code="at_capacity"}', values: 0+2x120}
      - {series: 'brood_creates_total{instance="h1", template="b", source="hot"}', values: 0x120}
      - {series: 'brood_create_failures_total{instance="h1", template="b", code="bad_image"}', values: 0+1x120}
      - {series: 'brood_creates_total{template="c", source="hot"}', values: 0+100x120}
      - {series: 'brood_create_failures_total{template="c", code="guest_failed"}', values: 0+1x120}
      - {series: 'brood_create_failures_total{template="c", code="not_ready"}', values: 0+50x120}
    promql_expr_test:
      - expr: *fired
        eval_time: 2h
        exp_samples:
          - {labels: '{alertname="BroodCreatesFailing", code="at_capacity", instance="h1", template="a"}', value: 1}
          - {labels: '{alertname="BroodCreatesFailing", code="bad_image", instance="h1", template="b"}', value: 1}
    alert_rule_test:
      - alertname: BroodCreatesFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: h1, template: a, code: at_capacity, severity: critical}
            exp_annotations:
              summary: >-
                Creates of a on h1 are refused for lack of room. Remove sandboxes, raise the host's limits or add a host.
          - exp_labels: {instance: h1, template: b, code: bad_image, severity: critical}
            exp_annotations:
              summary: >-
                Creates of b on h1 fail with bad_image. Run `brood doctor`, and read `journalctl BROOD_EVENT=create_failed`.

  - name: one host is in trouble for long, and another briefly
    input_series:
      - {series: 'brood_disk_reserve_bytes{instance="h1"}', values: 1e9x120}
      - {series: 'brood_disk_free_bytes{instance="h1"}', values: 2e9x120}
      - {series: 'brood_config_errors{instance="h1"}', values: 1x120}
      - {series: 'up{instance="h1", job="brood"}', values: 1x100 0x19}
      - {series: 'brood_disk_reserve_bytes{instance="h2"}', values: 1e9x120}
      - {series: 'brood_disk_free_bytes{instance="h2"}', values: 2e9x2 9e9x117}
      - {series: 'brood_config_errors{instance="h2"}', values: 1x5 0x114}
      - {series: 'up{instance="h2", job="brood"}', values: 1x30 0x2 1x86}
      - {series: 'up{instance="h2", job="other"}', values: 0x120}
    promql_expr_test:
      - expr: *fired
        eval_time: 2h
        exp_samples:
          - {labels: '{alertname="BroodDiskNearReserve", instance="h1"}', value: 1}
          - {labels: '{alertname="BroodConfigurationNotInForce", instance="h1"}', value: 1}
          - {labels: '{alertname="BroodDown", instance="h1", job="brood"}', value: 1}

  - name: a host refuses creates while it drains
    input_series:
      - {series: 'brood_creates_total{template="a", source="hot"}', values: 0x120}
      - {series: 'brood_create_failures_total{template="a", code="draining"}', values: 0+100x120}
    promql_expr_test:
      - expr: *fired
        eval_time: 2h
        exp_samples: []

  - name: h1 is dead, h2 is cut off from one gateway, h3 reboots, and h4 wants no creates
    input_series:
      - {series: 'haproxy_server_status{job="brood-gateway", host="g1", proxy="creates", server="h1", state="DOWN"}', values: 1x120}
      - {series: 'haproxy_server_status{job="brood-gateway", host="g2", proxy="creates", server="h1", state="DOWN"}', values: 1x120}
      - {series: 'haproxy_server_status{job="brood-gateway", host="g1", proxy="creates", server="h2", state="DOWN"}', values: 0x120}
      - {series: 'haproxy_server_status{job="brood-gateway", host="g1", proxy="creates", server="h2", state="UP"}', values: 1x120}
      - {series: 'haproxy_server_status{job="brood-gateway", host="g2", proxy="creates", server="h2", state="DOWN"}', values: 0x60 1x59}
      - {series: 'brood_weight{host="h2"}', values: 50x120}
      - {series: 'haproxy_server_status{job="brood-gateway", host="g1", proxy="creates", server="h3", state="DOWN"}', values: 0x30 1x7 0x81}
      - {series: 'haproxy_server_status{job="brood-gateway", host="g1", proxy="creates", server="h4", state="DOWN"}', values: 1x120}
      - {series: 'brood_weight{host="h4"}', values: 0x120}
    promql_expr_test:
      - expr: *fired
        eval_time: 2h
        exp_samples:
          - {labels: '{alertname="BroodHostDownAtGateway", host="h1", server="h1"}', value: 1}
          - {labels: '{alertname="BroodHostDownAtGateway", host="h2", server="h2"}', value: 1}
    alert_rule_test:
      - alertname: BroodHostDownAtGateway
        eval_time: 30m
        exp_alerts:
          - exp_labels: {host: h1, server: h1, severity: critical}
            exp_annotations:
              summary: >-
                h1 fails the health check of 2 of the gateways. Read why in a gateway's `journalctl -u haproxy`, and
                check the host, the network and the fleet's certificates.

  - name: one gateway loses its hosts and then dies, another falters, and an unrelated HAProxy has no servers
    input_series:
      - {series: 'haproxy_backend_active_servers{job="brood-gateway", instance="g1", proxy="creates"}', values: 2x30 0x10}
      - {series: 'up{job="brood-gateway", instance="g1"}', values: 1x41 0x78}
      - {series: 'haproxy_backend_active_servers{job="brood-gateway", instance="g2", proxy="creates"}', values: 2x30 0 1x88}
      - {series: 'up{job="brood-gateway", instance="g2"}', values: 1x60 0 1x58}
      - {series: 'haproxy_backend_active_servers{job="other", instance="g3", proxy="creates"}', values: 0x120}
    promql_expr_test:
      - expr: *fired
        eval_time: 2h
        exp_samples:
          - {labels: '{alertname="BroodNoHostTakesCreates", job="brood-gateway", instance="g1", proxy="creates"}', value: 1}
          - {labels: '{alertname="BroodGatewayDown", job="brood-gateway", instance="g1"}', value: 1}

  - name: h1 is left drained, h2 never warms, and h3 is updated as usual
    input_series:
      - {series: 'brood_draining{instance="h1"}', values: 0x30 1x89}
      - {series: 'brood_warming{instance="h2"}', values: 1x120}
      - {series: 'brood_draining{instance="h3"}', values: 0x30 1x15 0x73}
      - {series: 'brood_warming{instance="h3"}', values: 0x50 1x10 0x58}
    promql_expr_test:
      - expr: *fired
        eval_time: 2h
        exp_samples:
          - {labels: '{alertname="BroodHostStaysDrained", instance="h1"}', value: 1}
          - {labels: '{alertname="BroodHostStaysWarming", instance="h2"}', value: 1}

  - name: a sick appliance beside a sound one
    input_series:
      - {series: 'brood_appliance_disk_failing{instance="sick", disk="/dev/sda"}', values: 0x60 1x60}
      - {series: 'brood_appliance_disk_failing{instance="sick", disk="/dev/sdb"}', values: 0x120}
      - {series: 'brood_appliance_mirror_missing_disks{instance="sick"}', values: 0x60 1x60}
      - {series: 'brood_appliance_mirror_missing_disks{instance="sound"}', values: 0x60 1x2 0x58}
      - {series: 'brood_appliance_fallen_back{instance="sick"}', values: 0x60 1x60}
      - {series: 'brood_appliance_fallen_back{instance="sound"}', values: 0x120}
      - {series: 'brood_appliance_backup_last_seconds{instance="sick"}', values: 0x120}
      - {series: 'brood_appliance_backup_max_age_seconds{instance="sick"}', values: 1800x120}
      - {series: 'brood_appliance_backup_last_seconds{instance="sound"}', values: 0x59 3600x60}
      - {series: 'brood_appliance_backup_max_age_seconds{instance="sound"}', values: 1800x120}
      - {series: 'brood_appliance_certificate_expiry_seconds{instance="sick", certificate="api"}', values: 1818000x120}
      - {series: 'brood_appliance_certificate_expiry_seconds{instance="sound", certificate="api"}', values: 1900000x120}
    promql_expr_test:
      - expr: *fired
        eval_time: 2h
        exp_samples:
          - {labels: '{alertname="BroodDiskFailing", instance="sick", disk="/dev/sda"}', value: 1}
          - {labels: '{alertname="BroodMirrorDegraded", instance="sick"}', value: 1}
          - {labels: '{alertname="BroodGenerationFellBack", instance="sick"}', value: 1}
          - {labels: '{alertname="BroodBackupOld", instance="sick"}', value: 1}
          - {labels: '{alertname="BroodCertificateExpiring", instance="sick", certificate="api"}', value: 1}
