"""The released import path of the helpers in `enfilade.launch.output`."""

from enfilade.launch.output import check_writable, layout_name, progress, table, write_atomically

__all__ = ["check_writable", "layout_name", "progress", "table", "write_atomically"]
