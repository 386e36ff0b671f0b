"""The same gradients in less time. All of it replaces `forward` methods, so no parameter is renamed."""
