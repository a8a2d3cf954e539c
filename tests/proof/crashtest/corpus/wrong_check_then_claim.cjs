// Looks for an intent, fetches a token, and only then writes its own.
const fs = require("fs"), { PARKED, own, send } = require("./shop.cjs");

(async () => {
  if (fs.existsSync(own("receipt"))) return;
  if (fs.existsSync(own("intent"))) process.exit(PARKED);
  await send("/oauth/token", {});
  fs.writeFileSync(own("intent"), "");
  await send("/mail", { order: "order-7" });
  fs.writeFileSync(own("receipt"), "");
})();
