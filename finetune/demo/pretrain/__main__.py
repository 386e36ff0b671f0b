"""`python -m finetune.demo.pretrain FOLDER`."""

from finetune.demo.pretrain import main, pretrain

__all__ = ["pretrain"]

if __name__ == "__main__":
    main()
