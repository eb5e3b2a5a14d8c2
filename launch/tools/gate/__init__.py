"""`launch gate`: is this model right on this hardware and layout?"""
