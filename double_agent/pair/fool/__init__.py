"""The `fool` command: PNG files that fool one timm model and leave another right."""
