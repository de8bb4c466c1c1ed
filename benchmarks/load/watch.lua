-- For wrk: asks for the page, its figures and the metrics, each about three times a second.
local paths = { "/", "/status", "/metrics" }
local asked = 0

function request()
  asked = asked + 1
  return wrk.format("GET", paths[asked % #paths + 1])
end

function delay()
  return 100
end
