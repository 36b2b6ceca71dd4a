"""How a simulated pod learns and passes on drafters, and a fleet of such pods."""

import hashlib
from dataclasses import dataclass, field, replace

from fleet_simulator import Fleet
from specfleet_api.stats import DrafterSharing, Improvement, LearningStats

CANDIDATE_SECONDS = 30
MIN_WIN = 0.004


@dataclass
class LearningFleet(Fleet):
    """Each candidate closes half of the gap between the learner's acceptance and `best_acceptance`."""

    task: str = "first"  # A drafter helps only on the task that it was learned on.
    best_acceptance: float = 0.7
    luck: float = 0.0  # What every candidate seems to gain, on top of what it does.
    refusal: str = ""
    has_old_runtime: bool = False
    is_partitioned: bool = False  # No pod can reach another.
    volume: dict | None = None  # The drafter that is stored for each lineage.
    drafters: dict = field(default_factory=dict)  # The task and the acceptance of each, by digest.
    configs: dict = field(default_factory=dict)  # The annotation of each pod.
    max_learners: int = 0

    def held(self):
        """The drafter of each ready pod."""
        return [self.learning_stats(name).drafter for name, pod in self.pods.items() if pod.replica.ready]

    def learning_stats(self, name):
        engine = self.pods[name].counters.stats.engine
        engine.learning = engine.learning or LearningStats(refusal=self.refusal)
        return engine.learning

    def restart(self, name):
        stats = self.pods[name].counters.stats
        stats.boot += "+"
        stats.engine.learning = LearningStats()
        stats.sharing = None

    def behaviour_of(self, pod):
        behaviour = super().behaviour_of(pod)
        learning = pod.counters.stats.engine.learning
        task, acceptance = self.drafters.get(learning and learning.drafter, (None, 0))
        return replace(behaviour, acceptance=max(acceptance, behaviour.acceptance)) if task == self.task else behaviour

    def _create_pod(self, revision, decision):
        super()._create_pod(revision, decision)
        if not self.has_old_runtime:
            self.learning_stats(list(self.pods)[-1])

    def apply_decision(self, decision):
        super().apply_decision(decision)
        self.configs = {
            name: decision.learning_by_replica.get(name) or decision.learning_by_revision.get(pod.replica.revision)
            for name, pod in self.pods.items()
        }
        self.max_learners = max(self.max_learners, sum(bool(each and each.trains) for each in self.configs.values()))
        for name, pod in self.pods.items():
            if pod.replica.ready and not self.has_old_runtime:
                self._follow(name, pod, self.configs[name])

    def _follow(self, name, pod, config):
        stats = pod.counters.stats
        learning = self.learning_stats(name)
        if config is None:
            learning.drafter = ""
            stats.sharing = None
            return

        if stats.sharing is None or stats.sharing.lineage != config.lineage:
            learning.drafter = (self.volume or {}).get(config.lineage, "")
        public_key = hashlib.sha256(stats.boot.encode()).hexdigest()
        if config.drafter == "" or self._can_fetch(config, public_key):
            learning.drafter = config.drafter
            learning.improvement = None
        if config.trains and self.traffic:
            self._train(pod, learning)
        stats.sharing = DrafterSharing(public_key, config.lineage, learning.drafter)
        if self.volume is not None and learning.drafter:
            self.volume[config.lineage] = learning.drafter

    def _can_fetch(self, config, public_key):
        sources = [name for name, pod in self.pods.items() if f"http://{pod.replica.address}:8001" in config.sources]
        return not self.is_partitioned and any(
            public_key in self.configs[name].readers and self.learning_stats(name).drafter == config.drafter
            for name in sources
        )

    def _train(self, pod, learning):
        learning.train_seconds += self.tick_seconds
        if learning.train_seconds < (learning.num_candidates + 1) * CANDIDATE_SECONDS:
            return
        learning.num_candidates += 1
        before = self.behaviour_of(pod).acceptance
        after = (before + self.best_acceptance) / 2
        if after + self.luck - before >= MIN_WIN:
            learning.drafter = hashlib.sha256(str(len(self.drafters)).encode()).hexdigest()
            learning.improvement = Improvement(before, after + self.luck, num_tokens=2000)
            learning.num_improvements += 1
            self.drafters[learning.drafter] = self.task, after
