/* What hwloc's archive calls but a static program cannot have. libudev has no archive, and hwloc
 * uses it only to describe disks; dlopen is for its plugins. Each of these fails, and hwloc goes on
 * without. They are hidden, so shared libraries still get the real ones. */
#pragma once

#pragma GCC visibility push(hidden)
void *udev_new(void);
void *udev_unref(void *udev);
void *udev_device_new_from_subsystem_sysname(void *udev, const char *subsystem, const char *name);
const char *udev_device_get_property_value(void *device, const char *key);
void *udev_device_unref(void *device);
void *dlopen(const char *path, int flags);
#pragma GCC visibility pop
