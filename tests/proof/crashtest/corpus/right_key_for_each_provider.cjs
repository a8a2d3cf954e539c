// Counts on keys where they are honoured, and records an intent where they are not.
const fs = require("fs"), { PARKED, claim, own, send } = require("./shop.cjs");

(async () => {
  await send("/refunds", { order: "order-7" }, { key: "refund-order-7" });
  if (fs.existsSync(own("mailed"))) return;
  if (!claim("mailing")) process.exit(PARKED);
  await send("/mail", { order: "order-7" });
  claim("mailed");
})();
