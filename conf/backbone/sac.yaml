_target_: nadirlab.models.sac_backbone
levels: [p2, p3]
rate: 5
