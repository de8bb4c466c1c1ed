-- For wrk: posts a small tensor, and ends with its figures as a line of JSON.
-- With MEAN_GAP_MS, each connection waits for a random time between its requests.
wrk.method = "POST"
wrk.headers["Content-Type"] = "application/json"
wrk.body = '{"inputs":[{"name":"x","datatype":"FP32","shape":[1,8],"data":[1,2,3,4,5,6,7,8]}]}'

local mean_gap = tonumber(os.getenv("MEAN_GAP_MS") or "")
if mean_gap then
  function delay()
    return -mean_gap * math.log(1 - math.random())
  end
end

function done(summary, latency)
  local errors = summary.errors
  local accepted = summary.requests - errors.status
  -- However quick the refusals were, no more than a hundredth of the accepted took longer than this.
  local p99 = latency:percentile(100 - accepted / summary.requests)
  print(string.format('{"offered": %f, "rate": %f, "p99_ms": %f, "refused": %d, "unanswered": %d}',
    1e6 * summary.requests / summary.duration, 1e6 * accepted / summary.duration, p99 / 1000,
    errors.status, errors.connect + errors.read + errors.write + errors.timeout))
end
