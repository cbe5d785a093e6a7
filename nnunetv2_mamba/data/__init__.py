"""Patch sampling, augmentation and loss targets, on any device."""
