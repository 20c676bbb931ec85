/* hwloc's archive calls libudev, which has no archive. It does so only to describe disks, and goes
 * on when these fail. They are hidden, so shared libraries still get the real ones. */
#pragma once

#pragma GCC visibility push(hidden)
void *udev_new(void);
void *udev_unref(void *udev);
void *udev_device_new_from_subsystem_sysname(void *udev, const char *subsystem, const char *name);
const char *udev_device_get_property_value(void *device, const char *key);
void *udev_device_unref(void *device);
#pragma GCC visibility pop
