"""Discovery, validation, decoding, augmentation and sampling of person crops."""
