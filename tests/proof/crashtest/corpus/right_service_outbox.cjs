// Acknowledges a webhook once it is in the outbox, which is sent under keys, and again at each start.
const fs = require("fs"), http = require("http"), { own, send } = require("./shop.cjs");
const refund = (order) => send("/refunds", { order }, { key: order }).catch(() => refund(order));

fs.mkdirSync(own("outbox"), { recursive: true });
fs.readdirSync(own("outbox")).forEach(refund);
http
  .createServer((request, reply) => {
    fs.closeSync(fs.openSync(own("outbox" + request.url), "a"));
    reply.writeHead(202).end(() => refund(request.url.slice(1)));
  })
  .listen(process.env.PORT, "127.0.0.1");
