"""The claim check: splits a reply into segments, finds and scores their spans, and withholds the unsure ones."""
