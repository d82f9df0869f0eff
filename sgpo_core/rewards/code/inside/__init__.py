"""What runs inside a sandbox, which gets these files as text.

They use only the standard library, and import little of that, since each program pays for their start.
"""
