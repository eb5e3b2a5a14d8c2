"""DeepSeek-V4-Flash, from its checkpoint as published."""
