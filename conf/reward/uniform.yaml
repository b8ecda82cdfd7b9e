# Any task: every component weighs 1.
default_weight: 1
