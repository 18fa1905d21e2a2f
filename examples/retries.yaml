# A task that fails twice, and is tried again after 100ms and then 200ms.
kind: Job
name: flaky
run: |
  echo "attempt $NEAP_ATTEMPT"
  test "$NEAP_ATTEMPT" -ge 3
retries: 3
backoff: 100ms
timeout: 1m
memory: 64Mi
