"""Recipe keys that say how a run is watched: `validation` and `logging`. None of them changes what is trained."""

from finetune.config.section import Section, key


class ValidationSettings(Section):
    every: int = key(250, "Validate at step 0, every this many steps, and at the end.", on_resume="free", ge=1)


class LoggingSettings(Section):
    every: int = key(1, "Steps between logs to the trackers, over which norms are averaged.", on_resume="free", ge=1)
