/* `ddlaunch doctor`: an ordinary launch whose ranks examine their nodes, and then the findings. */
#pragma once

/* Takes main's arguments, and returns its status. */
int doctor_main(int argc, char **argv);
