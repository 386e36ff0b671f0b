"""Former names, until their last user has moved."""

from finetune.demo.pretrain import *  # noqa: F403
