_target_: nadirlab.models.c3_backbone
