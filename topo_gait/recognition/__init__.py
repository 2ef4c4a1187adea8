"""Gait descriptors, enrolment, and closed-set and open-set identification."""
