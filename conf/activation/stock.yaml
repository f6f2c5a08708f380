# SiLU.
