"""Components of a pipeline that come from single weight files (`model.files`)."""
