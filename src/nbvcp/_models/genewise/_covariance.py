"""The rows and columns of each gene's stored covariance."""

LOG_MEAN = 0
LOGIT_P = 1
LOGIT_GATE = 2
