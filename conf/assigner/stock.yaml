# The family's assigner.
