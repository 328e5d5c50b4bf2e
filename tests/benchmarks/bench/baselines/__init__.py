"""Other systems' ways to move weights, on Gloo.

Nothing here imports weightcast, so their dumps are an independent check of its bytes.
"""
