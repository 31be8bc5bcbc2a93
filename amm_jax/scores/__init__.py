"""Attacks, detectors and defences as one type, `Score`: what each measures, fits and gives."""
