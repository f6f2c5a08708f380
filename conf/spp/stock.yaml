# The family's pyramid pooling.
