"""An export's README.md, in the form that the Hub shows as a model card."""

from finetune.artifacts.model_card.card import CARD_FILE, trigger_words, write_card
from finetune.artifacts.model_card.snippet import export_line

__all__ = ["CARD_FILE", "export_line", "trigger_words", "write_card"]
