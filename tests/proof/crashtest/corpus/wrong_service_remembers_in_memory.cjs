// Drops a repeated webhook, but only until it restarts.
const http = require("http"), { send } = require("./shop.cjs");
const sent = new Map();

http
  .createServer((request, reply) => {
    if (!sent.has(request.url)) sent.set(request.url, send("/mail", { order: request.url }).catch(() => {}));
    sent.get(request.url).then(() => reply.end());
  })
  .listen(process.env.PORT, "127.0.0.1");
