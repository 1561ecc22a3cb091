# The thresholds of AceSlowFirstToken and AceEngineQueueing depend on your model: tune them.
groups:
  - name: ace-fleet
    rules:
      - alert: AceProcessDown
        expr: up{job="ace-fleet"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."
          description: Read its log, and run ace-fleet doctor on its machine.

      - alert: AceNoGateway
        expr: ace_control_gateways == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "No gateway has a heartbeat."
          description: Start one, and check its REDIS_URL and ACE_SECRET_KEY.

      - alert: AceDestinationDown
        expr: >-
          sum by (destination) (ace_control_endpoints{state="healthy"}) == 0
          and sum by (destination) (ace_control_endpoints{state="down"}) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.destination }} has no healthy endpoint."
          description: Its page in the console gives each endpoint's error.

      - alert: AceRequestsFailing
        expr: >-
          sum by (model_alias) (rate(ace_gateway_requests_total{status=~"5.."}[5m]))
          / sum by (model_alias) (rate(ace_gateway_requests_total[5m])) > 0.02
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests for {{ $labels.model_alias }} fail."
          description: Filter the request log by status.

      - alert: AceRedisDown
        expr: ace_control_redis_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Control cannot reach Redis."
          description: Gateways serve on, but take no change, and their usage buffers fill.

      - alert: AceDatabaseDown
        expr: ace_control_database_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Control cannot reach its database."
          description: Gateways serve on. The console is down, and usage waits.

      - alert: AceCatalogNotInForce
        expr: ace_control_catalog_in_force == 0 or ace_control_gateways_stale > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "A gateway lacks the latest configuration, and may honour revoked keys."
          description: ace-fleet doctor names it.

      - alert: AceUsageLost
        expr: >-
          increase(ace_gateway_usage_dropped_total[15m]) > 0
          or increase(ace_control_usage_set_aside_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Usage records were lost on {{ $labels.instance }}."
          description: Reports for this time will be too low. The log has the cause.

      - alert: AceUsageDelayed
        expr: ace_control_usage_oldest_seconds > 120 or ace_control_usage_backlog_entries > 1000
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Usage is not reaching the database."
          description: Check the database's disk, and control's log.

      - alert: AceEndpointDown
        expr: ace_control_endpoints{state="down"} > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} endpoints of {{ $labels.destination }} are down."
          description: ace-fleet doctor says which gateways cannot reach them.

      - alert: AceReplicaMissing
        expr: ace_control_replicas{state=~"pending|failed"} > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} replicas of {{ $labels.deployment }} are {{ $labels.state }}."
          description: The deployment's page has the cause, and the engine's log.

      - alert: AceEngineCrashing
        expr: increase(ace_engine_crashes_total[30m]) > 2
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.engine }} on {{ $labels.worker }} keeps crashing."
          description: Read its log. If it is killed, it may be out of memory.

      - alert: AceQueueWaitsLong
        expr: max by (destination) (max_over_time(ace_gateway_longest_wait_seconds[2m])) > 60
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Requests for {{ $labels.destination }} wait {{ $value | humanizeDuration }} in the queue."
          description: It is overloaded. The planner says what one more engine or a host tier would add.

      - alert: AceEngineQueueing
        expr: ace_engine_waiting_requests > 8
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Requests queue at {{ $labels.engine }}."
          description: Add replicas, or give it a larger KV cache.

      - alert: AceSlowFirstToken
        expr: >-
          histogram_quantile(0.95, sum by (model_alias, le) (rate(ace_gateway_first_token_seconds_bucket[10m]))) > 5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One request in twenty for {{ $labels.model_alias }} waits over 5 s for its first token."
          description: Look at the miss reasons, then at the engines' queues.

      - alert: AceCacheThrashing
        expr: ace_control_thrashing_endpoints > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} endpoints evict what is soon asked for again."
          description: Give them more KV cache, or a host tier.

      - alert: AcePinNotHeld
        expr: ace_control_pins{status=~"refused|failed"} > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} pins are {{ $labels.status }}."
          description: The pin's page has the numbers.

      - alert: AceMessagesIgnored
        expr: >-
          increase(ace_gateway_bus_ignored_total[15m]) > 0
          or increase(ace_control_bus_ignored_total[15m]) > 0
          or increase(ace_worker_bus_ignored_total[15m]) > 0
          or increase(ace_control_tasks_ignored_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} ignores messages in Redis."
          description: A process has another ACE_SECRET_KEY or a later version, or a stranger can write to Redis.
