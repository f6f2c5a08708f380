_target_: nadirlab.models.TimmBackbone
name: ??? # such as resnet18.a1_in1k or swin_tiny_patch4_window7_224.ms_in1k
pretrained: true # downloads the weights from huggingface.co, once
