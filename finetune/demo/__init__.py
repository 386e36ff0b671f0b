"""A finetune that a laptop finishes in minutes: a miniature pretrained Wan model learns a shape it has never seen."""
