/* Preloaded, it ends a process that connects to, or looks up, anything but this machine's loopback.
   Unlike a hook in Python, it also holds for gRPC, Gloo and TensorStore. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static void require_loopback(const char *host) {
  const char *allowed[] = {"127.0.0.1", "::ffff:127.0.0.1", "::1", "localhost"};
  for (size_t i = 0; i < sizeof allowed / sizeof *allowed; i++)
    if (!strcmp(host, allowed[i])) return;
  fprintf(stderr, "This test may reach loopback only, and not %s.\n", host);
  _exit(97);
}

int connect(int fd, const struct sockaddr *address, socklen_t length) {
  if (address->sa_family == AF_INET || address->sa_family == AF_INET6) {
    char host[NI_MAXHOST] = "";
    getnameinfo(address, length, host, sizeof host, NULL, 0, NI_NUMERICHOST);
    require_loopback(host);
  }
  int (*real)(int, const struct sockaddr *, socklen_t) = dlsym(RTLD_NEXT, "connect");
  return real(fd, address, length);
}

int getaddrinfo(const char *host, const char *port, const struct addrinfo *hints,
                struct addrinfo **found) {
  if (host) require_loopback(host);
  __typeof__(&getaddrinfo) real = dlsym(RTLD_NEXT, "getaddrinfo");
  return real(host, port, hints, found);
}
