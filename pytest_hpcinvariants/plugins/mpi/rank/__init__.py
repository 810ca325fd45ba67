"""What runs on a rank: an ordinary pytest that runs the tests it is sent, and reports to nobody
but the controller.

`main` starts that pytest, `plugin` quietens it, and `runner` carries out the controller's orders.
"""
