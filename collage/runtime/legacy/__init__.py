"""All that only older modules need. It changes only to keep them running.

Format 2 becomes today's form as it is read. Format 1 has bytecode for Relax's VM, so the native
module hands its calls to the files here, and they take turns.
"""
