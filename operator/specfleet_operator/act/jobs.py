"""Writes the golden check's Jobs and CronJob, and the Job that sends synthetic probes."""

from specfleet_operator.act.context import ActContext
from specfleet_operator.act.diff import with_spec_hash
from specfleet_operator.kube.client import JsonObject
from specfleet_operator.manifests.golden_jobs import CheckedPod, GoldenJobBuilder
from specfleet_operator.manifests.probe_job import probe_job
from specfleet_operator.snapshot import GOLDEN_JOB, PROBE_JOB


async def sync_golden_jobs(context: ActContext) -> None:
    live = context.live
    writer = context.writer
    plan = context.decision.golden_jobs

    for name in plan.stop:
        await _delete_job(context, name)
    if not plan.start:
        writer.clear_rejection(GOLDEN_JOB)
    if live.spec.golden is None:
        await writer.sync("cronjobs", [])
        return

    builder = GoldenJobBuilder(live.resource, live.spec.golden, context.config, live.spec.rollout.progress_deadline)
    for check in plan.start:
        baseline = _checked_pod(context, check.against) if check.against else None
        job = builder.job(check, _checked_pod(context, check.pod), baseline)
        await writer.create_all("jobs", [job], rejection_key=GOLDEN_JOB)

    if plan.nightly:
        cron_job = builder.cron_job(plan.nightly, _checked_pod(context, plan.nightly.pod))
        await writer.sync("cronjobs", [with_spec_hash(cron_job)])
    else:
        await _suspend_cron_jobs(context)


def _checked_pod(context: ActContext, pod_name: str) -> CheckedPod:
    record = context.live.records[context.live.revision_of_pod(pod_name)]
    return CheckedPod(record.resolved, context.endpoint_of(pod_name))


async def _suspend_cron_jobs(context: ActContext) -> None:
    """With no pod to check, a scheduled Job would send the API key to an address that may be another pod's by now."""
    for cron_job in context.live.owned("cronjobs"):
        if not cron_job["spec"].get("suspend"):
            await context.writer.patch(f"cronjobs/{cron_job['metadata']['name']}", {"spec": {"suspend": True}})


async def sync_probe_job(context: ActContext) -> None:
    """A probe Job's name is a hash of its contents, so any change replaces the Job."""
    desired = _desired_probe_job(context)
    desired_name = desired["metadata"]["name"] if desired else None
    live_names = context.live.probe_job_names()

    if desired is None:
        context.writer.clear_rejection(PROBE_JOB)
    for name in live_names:
        if name != desired_name:
            await _delete_job(context, name)
    if desired and desired_name not in live_names:
        await context.writer.create_all("jobs", [desired], rejection_key=PROBE_JOB)


def _desired_probe_job(context: ActContext) -> JsonObject | None:
    live = context.live
    endpoints = [context.endpoint_of(name) for name in context.decision.synthetic_traffic_pods]
    if not endpoints or live.spec.rollout.probes is None:
        return None
    canary = live.records[live.revision].resolved
    return probe_job(live.resource, canary, live.spec.rollout.probes, endpoints, context.config)


async def _delete_job(context: ActContext, name: str) -> None:
    # By default, deleting a Job would leave its pods running.
    await context.writer.delete(f"jobs/{name}", propagationPolicy="Background")
