-- Argo CD's health check for a SpeculativeDeployment. It needs no library, so useOpenLibs can stay off.
local status = obj.status or {}
local conditions = {}
for _, condition in ipairs(status.conditions or {}) do
  conditions[condition.type] = condition
end

local function is(kind, value)
  return conditions[kind] ~= nil and conditions[kind].status == value
end

local function health(verdict, kind)
  return {status = verdict, message = conditions[kind].message}
end

-- Until the operator has seen this spec, the conditions describe the one before.
if status.observedGeneration == obj.metadata.generation then
  if is("Stalled", "True") then return health("Degraded", "Stalled") end
  if is("Reconciling", "True") then return health("Progressing", "Reconciling") end
  if is("Ready", "True") then return health("Healthy", "Ready") end
  if is("Ready", "False") then return health("Suspended", "Ready") end
end
return {status = "Progressing", message = "Waiting for the operator to see this spec."}
