# promtool test rules alerts.test.yaml
# Each case lists everything that fires, so it also shows that the other rules stay quiet.
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a busy and healthy cluster raises nothing, nor does another job
    interval: 1m
    input_series:
      - {series: 'up{job="b", instance="r1"}', values: 1x30}
      - {series: 'baton_build_info{job="b", instance="r1", model_name="m"}', values: 1x30}
      - {series: 'baton_workers{job="b", role="decode", state="ready"}', values: 2x30}
      - {series: 'baton_workers{job="b", role="prefill", state="ready"}', values: 0x30}
      - {series: 'baton_workers{job="b", role="decode", state="connecting"}', values: 0x28 1 1}
      - {series: 'baton_lost_workers_total{job="b", instance="r1"}', values: 0x20 2x9}
      - {series: 'baton_lost_workers_total{job="b", instance="r2"}', values: 0x20 2x9}
      - {series: 'baton_worker_sequences{job="b", worker="busy"}', values: 5x30}
      - {series: 'baton_worker_steps_total{job="b", worker="busy"}', values: 0+100x30}
      - {series: 'baton_worker_sequences{job="b", worker="idle"}', values: 0x30}
      - {series: 'baton_worker_steps_total{job="b", worker="idle"}', values: 7x30}
      - {series: 'baton_requests_total{job="b", outcome="ok"}', values: 0+100x30}
      - {series: 'baton_requests_total{job="b", outcome="failed"}', values: 0+1x30}
      - {series: 'baton_requests_total{job="b", outcome="rejected"}', values: 0+1x30}
      - {series: 'baton_requests_total{job="b", outcome="invalid"}', values: 0+100x30}
      - {series: 'baton_transfers_total{job="b"}', values: 0+100x30}
      - {series: 'baton_transfer_failures_total{job="b"}', values: 0+1x30}
      - {series: 'baton_decode_kv_usage_ratio{job="b", instance="r1"}', values: 0.8x30}
      - {series: 'baton_decode_kv_usage_ratio{job="b", instance="r2"}', values: 0.8x30}
      - {series: 'up{job="other", instance="x"}', values: 0x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="other", le="20.0"}', values: 0x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="other", le="+Inf"}', values: 0+10x30}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 30m, exp_samples: []}

  - name: routers and workers that are missing
    interval: 1m
    input_series:
      - {series: 'up{job="b", instance="r1"}', values: 1x9 0x20}
      - {series: 'baton_build_info{job="b", instance="r1"}', values: 1x9 stale}
      - {series: 'baton_workers{job="b", instance="r2", role="decode", state="ready"}', values: 1x9 0x20}
      - {series: 'baton_workers{job="b", instance="r2", role="prefill", state="ready"}', values: 1x9 0x20}
      - {series: 'baton_workers{job="b", instance="r2", role="decode", state="refused"}', values: 0x9 1x20}
      - {series: 'baton_workers{job="b", instance="r2", role="decode", state="stuck"}', values: 0x9 1x20}
      - {series: 'baton_lost_workers_total{job="b", instance="r2"}', values: 0x20 1 2 3x7}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 11m, exp_samples: []}
      - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="BatonRouterDown"}', value: 1}
          - {labels: '{alertname="BatonNoDecodeWorker"}', value: 1}
          - {labels: '{alertname="BatonNoPrefillWorker"}', value: 1}
          - {labels: '{alertname="BatonWorkerCannotJoin"}', value: 1}
          - {labels: '{alertname="BatonWorkerStuck"}', value: 1}
          - {labels: '{alertname="BatonWorkersLost"}', value: 1}

  - name: classes that stay mixed are reported, but not an upgrade or another model
    interval: 1m
    input_series:
      - {series: 'baton_worker_info{job="mixed", worker="1", numeric_class="a"}', values: 1x40}
      - {series: 'baton_worker_info{job="mixed", worker="2", numeric_class="b"}', values: 1x40}
      - {series: 'baton_worker_info{job="upgraded", worker="3", numeric_class="a"}', values: 1x20 stale}
      - {series: 'baton_worker_info{job="upgraded", worker="4", numeric_class="b"}', values: 1x40}
      - {series: 'baton_worker_info{job="upgraded", worker="5", numeric_class="b"}', values: 1x40}
      - {series: 'baton_worker_info{job="upgraded", worker="6", numeric_class="c", model_name="m"}', values: 1x40}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 20m, exp_samples: []}
      - expr: count by (alertname, job) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="BatonMixedNumericClasses", job="mixed"}', value: 1}

  - name: a stalled worker is reported once, however many routers see it
    interval: 1m
    input_series:
      - {series: 'baton_worker_sequences{job="b", instance="r1", worker="w", role="decode"}', values: 3x30}
      - {series: 'baton_worker_steps_total{job="b", instance="r1", worker="w", role="decode"}', values: 0+9x9 81x20}
      - {series: 'baton_worker_sequences{job="b", instance="r2", worker="w", role="decode"}', values: 3x30}
      - {series: 'baton_worker_steps_total{job="b", instance="r2", worker="w", role="decode"}', values: 0+9x9 81x20}
    alert_rule_test:
      - alertname: BatonWorkerStalled
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: b, worker: w, role: decode}
            exp_annotations:
              summary: The decode worker w has requests and computes nothing.
              runbook_url: file:///usr/share/doc/baton/on-call.md#batonworkerstalled

  - name: an overloaded cluster with a bad network
    interval: 1m
    input_series:
      - {series: 'baton_build_info{job="b", instance="r1"}', values: 1x30}
      - {series: 'baton_requests_total{job="b", instance="r1", outcome="ok"}', values: 0+45x30}
      - {series: 'baton_requests_total{job="b", instance="r2", outcome="ok"}', values: 0+45x30}
      - {series: 'baton_requests_total{job="b", instance="r1", outcome="failed"}', values: 0+10x30}
      - {series: 'baton_requests_total{job="b", instance="r1", outcome="rejected"}', values: 0+10x30}
      - {series: 'baton_transfers_total{job="b"}', values: 0x30}
      - {series: 'baton_unreachable_pairs{job="b"}', values: 2x30}
      - {series: 'baton_transfer_failures_total{job="b"}', values: 0+10x30}
      - {series: 'baton_decode_kv_usage_ratio{job="b"}', values: 0.97x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="b", le="10.0"}', values: 0+80x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="b", le="20.0"}', values: 0+90x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="b", le="+Inf"}', values: 0+90x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="BatonRequestsFailing"}', value: 1}
          - {labels: '{alertname="BatonRequestsRejected"}', value: 1}
          - {labels: '{alertname="BatonTransfersFailing"}', value: 1}
          - {labels: '{alertname="BatonWorkersCannotTransfer"}', value: 1}
          - {labels: '{alertname="BatonSlowFirstToken"}', value: 1}
          - {labels: '{alertname="BatonDecodePoolFull"}', value: 1}
    alert_rule_test:
      - alertname: BatonRequestsFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: b}
            exp_annotations:
              summary: 10% of requests fail with a 5xx.
              runbook_url: file:///usr/share/doc/baton/on-call.md#batonrequestsfailing
