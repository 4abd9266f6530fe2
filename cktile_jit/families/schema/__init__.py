"""The records in which a family is described, and the words that their rows share."""
