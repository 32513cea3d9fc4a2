"""What an appliance does beside running sandboxes: its settings, its data disks, its console and its installer."""
