// Keeps its place in a file in the current folder, and removes it when it is done.
const fs = require("fs"), { send } = require("./shop.cjs");

(async () => {
  for (let next = fs.existsSync("place") ? Number(fs.readFileSync("place")) : 0; next < 2; next++) {
    await send("/refunds", { order: `order-${next}` }, { key: `refund-${next}` });
    fs.writeFileSync("place", String(next + 1));
  }
  fs.rmSync("place");
})();
